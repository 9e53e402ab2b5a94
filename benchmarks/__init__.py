"""What `make bench` runs. docs/performance.md holds the figures and explains the method.

Each module has `measure(workdir)`, which returns (what, figure) rows.
"""
