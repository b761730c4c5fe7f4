from bugs import Mutant, Subject

SUBJECTS = {"top-k": Subject("", "x.topk(4).values", "5, 60")}
MUTANTS = (
    Mutant("Top-k orders negative values by size", "top-k", "(word & SIGN ? ~word : word | SIGN)", "(word | SIGN)"),
)
