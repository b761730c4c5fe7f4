"""What a compiled model needs when it is called. Only a module with a tuned backward carries any of it."""
