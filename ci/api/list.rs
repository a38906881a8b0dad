//! Prints the public items in a file of rustdoc's JSON.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = std::env::args_os().nth(1).ok_or("the argument is rustdoc's JSON")?;
    let api = public_api::Builder::from_rustdoc_json(file).omit_blanket_impls(true).build()?;
    // No stable program can name these auto traits.
    let is_noise = |item: &String| {
        ["::Freeze for", "::UnsafeUnpin for"].iter().any(|noise| item.contains(noise))
    };
    api.items()
        .map(ToString::to_string)
        .filter(|item| !is_noise(item))
        .for_each(|item| println!("{item}"));
    Ok(())
}
