"""What is verified: each test draws cases and hands them to the `verify` fixture."""
