"""What a compiled model needs when it is called. No export carries it."""
