"""The files that users supply, as people and their tools save them."""
