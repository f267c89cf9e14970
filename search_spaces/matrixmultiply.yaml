# How many threads should Rust's matrixmultiply crate get, at each batch size? Run it in a Cargo
# project that turns on the crate's `threading` feature, such as examples/matrixmultiply:
#   autotune tune matrixmultiply --set program=my-binary
# docs/tune.md describes every key.

setup: [cargo, build, --release, --bin, "{program}", --target-dir, "{folder}"]
command: ["{folder}/release/{program}", "{batch}"]

knobs:
  # The crate reads this once, and never uses more than 4.
  threads: {values: [1, 2, 3, 4], env: MATMUL_NUM_THREADS}
  batch: [32, 1024]
  program: mlp
constraints:
  - threads <= cpus
by: batch
default: {threads: null}  # the variable unset

metric: {name: samples_per_second, regex: '(\S+) samples/s'}
direction: maximize
guard: {name: checksum, regex: 'checksum (\S+)', tolerance: 0.1%}
