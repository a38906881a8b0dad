//! Turns what `versus` has printed into a table and a plot. `benches/versus` runs it.
//!
//! Its folder has a file `SETTING.PEER.TUNING.txt` for each run. At each size the tuning counts that
//! was best for the peer.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;

const PLOTTED_SETTING: &str = "2-ranks";
const PLOTTED_CASES: [&str; 6] =
    ["allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall", "send_recv"];
const PLOTTED_PEERS: [(&str, &str, RGBColor); 4] = [
    ("openmpi4", "Open MPI 4", RGBColor(0, 114, 178)),
    ("openmpi5", "Open MPI 5", RGBColor(86, 180, 233)),
    ("mpich", "MPICH", RGBColor(0, 158, 115)),
    ("intel", "Intel MPI", RGBColor(213, 94, 0)),
];

/// By size: our microseconds, the peer's, and the peer's over ours.
type Curve = BTreeMap<u64, [f64; 3]>;
/// By setting, case and peer.
type Curves = BTreeMap<[String; 3], Curve>;

fn read(folder: &Path) -> Result<Curves> {
    let mut curves = Curves::new();
    for entry in folder.read_dir()? {
        let (path, name) =
            entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into_owned()))?;
        let [setting, peer, _, "txt"] = name.split('.').collect::<Vec<_>>()[..] else { continue };
        for line in std::fs::read_to_string(path)?.lines().filter(|line| !line.starts_with('#')) {
            let [case, bytes, ours, theirs, ratio] = line
                .split_whitespace()
                .collect::<Vec<_>>()
                .try_into()
                .ok()
                .with_context(|| format!("{name} has the line {line:?}"))?;
            let figures = [ours.parse()?, theirs.parse()?, ratio.parse()?];
            let best = curves
                .entry([setting, case, peer].map(str::to_owned))
                .or_default()
                .entry(bytes.parse()?)
                .or_insert(figures);
            if figures[2] < best[2] {
                *best = figures;
            }
        }
    }
    Ok(curves)
}

fn size(bytes: u64) -> String {
    match bytes {
        ..1024 => format!("{bytes} B"),
        1024..0x10_0000 => format!("{} KiB", (bytes as f64 / 102.4).round() / 10.0),
        _ => format!("{} MiB", (bytes as f64 / 104_857.6).round() / 10.0),
    }
}

fn table(curves: &Curves) -> Result<String> {
    let mut text = "| Setting | Case | Peer | Worst size | Geometric mean | Sizes lost | Ours / theirs at the least size, µs | At the greatest |\n".to_owned();
    text += "|---|---|---|---|---|---|---|---|\n";
    for ([setting, case, peer], curve) in curves {
        let ratios = || curve.iter().map(|(&bytes, figures)| (bytes, figures[2]));
        let (bytes, worst) =
            ratios().min_by(|one, other| one.1.total_cmp(&other.1)).context("a curve is empty")?;
        let mean = (ratios().map(|(_, ratio)| ratio.ln()).sum::<f64>() / curve.len() as f64).exp();
        let lost = ratios().filter(|&(_, ratio)| ratio < 1.0).count();
        let [first, last] = [curve.values().next(), curve.values().last()].map(|end| {
            end.map_or(String::new(), |[ours, theirs, _]| format!("{ours:.3} / {theirs:.3}"))
        });
        writeln!(
            text,
            "| {setting} | {case} | {peer} | {worst:.2} at {} | {mean:.2} | {lost} of {} | {first} | {last} |",
            size(bytes),
            curve.len()
        )?;
    }
    Ok(text)
}

fn plot(curves: &Curves, path: &Path) -> Result<()> {
    let canvas = SVGBackend::new(path, (960, 560)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let canvas = canvas.titled(
        "The peer's time over leancomm's, with 2 ranks. Above 1, leancomm is faster.",
        ("sans-serif", 20),
    )?;
    for (place, (area, case)) in canvas.split_evenly((2, 3)).iter().zip(PLOTTED_CASES).enumerate() {
        // Both axes in powers of two.
        let mut chart = ChartBuilder::on(area)
            .caption(case, ("sans-serif", 17))
            .margin(10)
            .x_label_area_size(22)
            .y_label_area_size(30)
            .build_cartesian_2d(3f64..27.0, -1.5f64..4.5)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(5)
            .y_labels(7)
            .label_style(("sans-serif", 13))
            .x_label_formatter(&|power| size(power.exp2() as u64))
            .y_label_formatter(&|power| power.exp2().to_string())
            .draw()?;
        chart.draw_series(LineSeries::new([(3.0, 0.0), (27.0, 0.0)], BLACK.stroke_width(2)))?;
        for (peer, name, color) in PLOTTED_PEERS {
            let Some(curve) = curves.get(&[PLOTTED_SETTING, case, peer].map(str::to_owned)) else {
                continue;
            };
            let points =
                curve.iter().map(|(&bytes, figures)| ((bytes as f64).log2(), figures[2].log2()));
            let line = move |(x, y)| PathElement::new([(x, y), (x + 16, y)], color.stroke_width(2));
            chart
                .draw_series(LineSeries::new(points, color.stroke_width(2)))?
                .label(name)
                .legend(line);
        }
        if place == PLOTTED_CASES.len() - 1 {
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperRight)
                .label_font(("sans-serif", 13))
                .background_style(WHITE)
                .draw()?;
        }
    }
    Ok(canvas.present()?)
}

fn main() -> Result<()> {
    let folder = std::path::PathBuf::from(
        std::env::args_os().nth(1).context("the argument is the folder with the results")?,
    );
    let curves = read(&folder)?;
    let table = table(&curves)?;
    print!("{table}");
    std::fs::write(folder.join("table.md"), table)?;
    plot(&curves, &folder.join("speed.svg"))
}
