"""Before a run: the ways in which a block can be cut, and the memory that each of them takes."""
