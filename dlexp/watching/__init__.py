"""Find out how long a real training loop waits for data, and why.

`loop` is `dlexp.watch`, which a program wraps around its loader. `script` is the command
`dlexp watch`, which runs an unedited script. `attached` is the part that runs inside that script.
"""
