# Train a torchvision classifier: forward, backward and SGD
_target_: dlexp.steps.model.Model
name: resnet50
classes: 1000
precision: float32 # or bfloat16, by autocast
barrier: false # true: ranks wait for each other after each step
