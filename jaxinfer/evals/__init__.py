"""Evaluations of a model's answers, and the gate that compares them with a baseline's."""
