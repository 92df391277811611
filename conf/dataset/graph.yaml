# @package _global_
# A graph with node features: an .npz, or a PyG Data in a .pt file
defaults:
  - override /sampler: neighbor

dataset:
  _target_: dlexp.datasets.graph.Graph
  path: null # null: synthetic data, generated once and kept
  manifest: null # this dataset has none
  stale_manifest: fail # this dataset has no manifest
  accept: null # this dataset raises no doubts
  limit: null
  subset: first # which `limit` seeds: first or random
  seeds: train_mask # another mask, or all
  features: host # index, cached, quiver, or none to sample only
  cache_size: 20% # for cached and quiver; or bytes, such as 200M
  devices: null # the GPUs that hold Quiver's cache; null: the rank's own
  cache_policy: device_replicate # Quiver's; or p2p_clique_replicate
  add_inverse_edges: null # for OGB's CSV files: true if the graph is undirected; null: as OGB does
  rebuild: false # true: load it anew, to time the storage
  max_graph_mb: null # a larger array of it is refused; null: this machine's memory
  synthetic:
    _target_: dlexp.demo.graphs.SyntheticGraph
    scale: 1 # of the nodes, edges and seeds
    nodes: 200000
    edges: 5000000
    seeds: 50000
    features: 64
    classes: 10
    seed: 0
