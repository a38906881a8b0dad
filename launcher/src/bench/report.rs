//! The table in the columns of nccl-tests, or the same as JSON. Only rank 0 prints.

use std::io::{self, Write};

use anyhow::{Context, Result};
use leancomm::CommContext;
use serde_json::{Value, json};

use super::options::{Collective, Operation, Options, name};
use super::trial::{Row, Timing};

pub struct Report<'a> {
    options: &'a Options,
    comm: &'a CommContext,
    rows: Vec<Row>,
    written: io::Result<()>,
}

impl<'a> Report<'a> {
    pub fn new(options: &'a Options, comm: &'a CommContext) -> Self {
        let mut report = Self { options, comm, rows: Vec::new(), written: Ok(()) };
        if !options.json {
            let Options { iters, warmup_iters, check, .. } = options;
            let (operation, ranks, place) = (name(options.operation), comm.size(), comm.place());
            let columns = |left: [&str; 5], right: [&str; 4]| {
                format!("#{}", &table_line(left, [right; 2])[1..])
            };
            report.print(&[
                format!("# leancomm {operation}: ranks {ranks}, place {place}, warm-up {warmup_iters}, timed {iters}, checked {check}"),
                format!("#\n#{:47}{:^38}{:^38}", "", "out-of-place", "in-place").trim_end().to_owned(),
                columns(["size", "count", "type", "redop", "root"], ["time", "algbw", "busbw", "#wrong"]),
                columns(["(B)", "(elements)", "", "", ""], ["(us)", "(GB/s)", "(GB/s)", ""]),
            ].join("\n"));
        }
        report
    }

    pub fn add(&mut self, row: Row) {
        if !self.options.json {
            let (op, root) = arguments(&row);
            let left = [
                row.bytes.to_string(),
                row.count.to_string(),
                name(row.case.element),
                op.unwrap_or("none".to_owned()),
                root.map_or("-1".to_owned(), |root| root.to_string()),
            ];
            let cells = |timing: Option<&Timing>| {
                let Some(timing) = timing else { return ["N/A"; 4].map(str::to_owned) };
                let [algbw, busbw] = self.bandwidths(&row, timing);
                let wrong = timing.wrong.map_or("N/A".to_owned(), |wrong| wrong.to_string());
                [
                    format!("{:.2}", timing.micros),
                    format!("{algbw:.2}"),
                    format!("{busbw:.2}"),
                    wrong,
                ]
            };
            self.print(&table_line(
                left,
                row.timings.each_ref().map(|timing| cells(timing.as_ref())),
            ));
        }
        self.rows.push(row);
    }

    /// Whether the output can no longer be written.
    pub fn is_cut_off(&self) -> bool {
        self.written.is_err()
    }

    /// Prints the end, and returns the exit code.
    pub fn finish(mut self) -> Result<u8> {
        let timings = || {
            self.rows
                .iter()
                .flat_map(|row| row.timings.iter().flatten().map(move |timing| (row, timing)))
        };
        let wrong: Option<u64> = timings().map(|(_, timing)| timing.wrong).sum();
        let busbw = timings().map(|(row, timing)| self.bandwidths(row, timing)[1]);
        let average_busbw = busbw.sum::<f64>() / timings().count() as f64;

        let end = if self.options.json {
            let document = json!({
                "operation": name(self.options.operation),
                "place": self.comm.place().to_string(),
                "ranks": self.comm.size(),
                "iters": self.options.iters,
                "warmup_iters": self.options.warmup_iters,
                "results": self.rows.iter().map(|row| self.row_as_json(row)).collect::<Vec<_>>(),
                "wrong": wrong,
                "average_busbw_gbps": average_busbw,
            });
            format!("{document:#}")
        } else {
            let status = match wrong {
                None => "not checked".to_owned(),
                Some(0) => "0 OK".to_owned(),
                Some(wrong) => format!("{wrong} FAILED"),
            };
            format!(
                "# Out of bounds values : {status}\n# Avg bus bandwidth    : {average_busbw:.2}"
            )
        };
        self.print(&end);

        crate::console::unless_closed(self.written).context("cannot write the results")?;
        let Some(wrong @ 1..) = wrong else { return Ok(0) };
        if self.comm.rank() == 0 {
            crate::console::report(&format!("{wrong} elements were wrong"));
        }
        Ok(1)
    }

    fn row_as_json(&self, row: &Row) -> Value {
        let timing = |timing: &Timing| {
            let [algbw, busbw] = self.bandwidths(row, timing);
            json!({ "time_us": timing.micros, "algbw_gbps": algbw, "busbw_gbps": busbw, "wrong": timing.wrong })
        };
        let (op, root) = arguments(row);
        json!({
            "size": row.bytes,
            "count": row.count,
            "type": name(row.case.element),
            "redop": op,
            "root": root,
            "out_of_place": row.timings[0].as_ref().map(timing),
            "in_place": row.timings[1].as_ref().map(timing),
        })
    }

    /// In GB/s: the size over the time, and that scaled to what each rank's link has to carry.
    fn bandwidths(&self, row: &Row, timing: &Timing) -> [f64; 2] {
        let (algbw, ranks) = (row.bytes as f64 / timing.micros / 1e3, self.comm.size() as f64);
        let factor = match row.case.collective.operation.pattern() {
            Operation::Allreduce => 2.0 * (ranks - 1.0) / ranks,
            Operation::Broadcast | Operation::Reduce | Operation::Sendrecv | Operation::Barrier => {
                1.0
            }
            _ => (ranks - 1.0) / ranks,
        };
        [algbw, algbw * factor]
    }

    fn print(&mut self, lines: &str) {
        if self.comm.rank() == 0 && self.written.is_ok() {
            self.written = writeln!(io::stdout(), "{lines}");
        }
    }
}

/// The row's reduce op and root, where it has them.
fn arguments(row: &Row) -> (Option<String>, Option<usize>) {
    let Collective { op, root, .. } = row.case.collective;
    (op.map(|op| op.to_string()), root)
}

fn table_line<T: std::fmt::Display>(
    [size, count, element, op, root]: [T; 5],
    timings: [[T; 4]; 2],
) -> String {
    let [out_of_place, in_place] = timings
        .map(|[time, algbw, busbw, wrong]| format!("{time:>12} {algbw:>8} {busbw:>8} {wrong:>6}"));
    let line =
        format!("{size:>12} {count:>12} {element:>6} {op:>6} {root:>5} {out_of_place} {in_place}");
    line.trim_end().to_owned()
}
