//! Measures one tensor: `cargo run --release --example one_tensor MODEL.gguf [TENSOR]`.

use std::error::Error;

use qgemv::{Device, gemv_tensors, measure_tensor};

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let model = args.next().ok_or("usage: one_tensor MODEL.gguf [TENSOR]")?;
    let first = gemv_tensors(&model)?.into_iter().next();
    let tensor = args.next().or(first).ok_or("the model has no GEMV")?;

    for row in measure_tensor(&model, &tensor, Device::Auto)? {
        match row.timing {
            Ok(t) => println!(
                "{:12} {:9.2} us {:5.1}% of roof",
                row.kernel, t.us, t.pct_roof
            ),
            Err(reason) => println!("{:12} {reason}", row.kernel),
        }
    }
    Ok(())
}
