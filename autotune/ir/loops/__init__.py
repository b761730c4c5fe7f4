"""Operations as loops: what one element of a result is, given its index. Fusing is then only substitution."""
