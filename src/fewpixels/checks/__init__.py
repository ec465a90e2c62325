"""How far a run's figures can be trusted, and whether a model fits its data.

`assess` turns the `evidence` of a run into findings and a verdict. To add a check:

1. Give it a `Code` in `core/findings.py`.
2. Give it a row in `table.py`: its message, its remedy, and what it does to the verdict.
3. Say when it applies. If that follows from what the run measured, add a rule to `rules.py`. If only an
   attack can see it, call `search.warn(code)` there.
"""
