"""JSON Schemas: the grammar that enforces one, and the validation of a finished reply."""
