# TFRecord files of tf.train.Example, or of raw payloads
defaults:
  - records
  - _self_

format: tfrecord
