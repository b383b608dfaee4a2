"""The modules of the commands in perf/."""
