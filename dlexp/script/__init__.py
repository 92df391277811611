"""`dlexp watch` and `dlexp explain` for a training script that is not edited.

`command` runs it through `launch`, with `dlexp.attached` inside. `logs` reads what that saw,
`figures` and `causes` make a result of it, and `inquiry` directs the trials of `explain`.
"""
