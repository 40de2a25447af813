"""Trees of drafted tokens, their verification, and the loop that repeats both."""
