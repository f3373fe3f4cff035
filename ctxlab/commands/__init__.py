"""The commands that open lessons, run them, and check ctxlab against real traffic."""
