"""Turn the pieces that a loader yields into batches, through a series of stages.

    pieces -> MarkHoles -> WindowShuffle -> Cut -> Refill -> the user's stages -> collate -> batches

`stream.Stream` picks the stages that a pass needs. None of dlexp's own stages has a state to save:
a resumed pass gets a plan that begins at its step, and their work follows from that plan.
"""
