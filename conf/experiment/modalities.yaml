# @package _global_
# Captions, Parquet images, text, tokens, speech and video, on both loaders
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: captions,hf_images,text,tokens,speech,video
      loader: torch,pipeline
