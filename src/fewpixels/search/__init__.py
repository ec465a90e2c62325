"""Running an attack: counting its passes, and taking its candidates to the judge.

A `Runner` gives the attack a `Search`. A proposal goes through `Search.propose`, which has the
`Box` check it, the model score it, and `Candidates` keep it if it is the image's best. Between steps,
`Search._sync` submits promising candidates to the `Ledger`, which records those that the judge passes.
"""
