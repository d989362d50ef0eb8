"""A job's ranks set against each other: which one the others wait for, and why."""
