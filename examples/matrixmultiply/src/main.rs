//! Passes samples through one dense layer, at the batch size given as the argument.

const SAMPLES: usize = 4096;
const WIDTH: usize = 256;

fn main() {
    let argument = std::env::args().nth(1).expect("usage: mlp BATCH");
    let batch: usize = argument.parse().expect("BATCH is a whole number");
    let wave = |count: usize| (0..count).map(|i| (i as f32).sin()).collect::<Vec<_>>();
    let (inputs, weights) = (wave(batch * WIDTH), wave(WIDTH * WIDTH));
    let mut outputs = vec![0f32; batch * WIDTH];
    let (steps, row) = (SAMPLES.div_ceil(batch), WIDTH as isize);

    let started = std::time::Instant::now();
    for _ in 0..steps {
        // SAFETY: each matrix is dense and row-major, of the size given here.
        unsafe {
            let (a, b, c) = (inputs.as_ptr(), weights.as_ptr(), outputs.as_mut_ptr());
            matrixmultiply::sgemm(batch, WIDTH, WIDTH, 1.0, a, row, 1, b, row, 1, 0.0, c, row, 1);
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    println!("{:.0} samples/s", (steps * batch) as f64 / seconds);
    println!("checksum {}", outputs.iter().map(|x| x.abs() as f64).sum::<f64>());
}
