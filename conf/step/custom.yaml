# Your own step: step.factory._target_=my_module.make_step
_target_: dlexp.steps.custom.Custom
factory: null # _target_ names a function that returns the step; the other keys are its arguments
barrier: false # true: ranks wait for each other after each step
