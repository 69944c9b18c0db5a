"""The planner, the writer, the critics and the guard."""
