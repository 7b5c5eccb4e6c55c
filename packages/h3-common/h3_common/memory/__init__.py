"""What a run will need, and its one plan. Only the packs that plan ship this room."""
