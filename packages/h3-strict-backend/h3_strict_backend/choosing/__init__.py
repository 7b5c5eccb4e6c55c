"""The mode `fastest`: the backends' contest on a real block, and the choice that is held."""
