"""`dlexp watch` and `dlexp explain` for a training script that is not edited.

`command` runs the script with `attached` inside it: through `relay` for `watch`, and through
`confinement` for `explain`. `logs` reads what was seen, and `figures` and `causes` turn that into a
result. For `explain`, `paused` orders the trials and `verdict` chooses them. `shown` masks the
script's command line.
"""
