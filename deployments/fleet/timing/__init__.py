"""The one model of time, and the targets that it is held against."""
