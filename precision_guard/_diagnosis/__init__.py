"""From a step that went wrong to a `Fault`: what happened, where, and what cures it."""
