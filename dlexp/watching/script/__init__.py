"""`dlexp watch` and `dlexp explain` for a training script that is not edited.

`command` runs the script with `attached` inside: through `relay` for `watch`, and through
`confinement` for `explain`. `logs` reads what was seen, `figures` and `causes` make a result of it,
and `inquiry` directs the trials of `explain`. `shown` masks the script's command line.
"""
