"""Online learning: the drafter is trained on the target's recent replies while the engine is idle."""
