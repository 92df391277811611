# Your own step: step.factory._target_=my_module.make_step
_target_: dlexp.steps.custom.Custom
factory: null # its other keys are the arguments
barrier: false # true: ranks wait for each other after each step
