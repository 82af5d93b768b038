"""The internal graph: a flat list of function calls that every front end lowers to."""
