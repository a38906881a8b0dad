//! The flags of nccl-tests that are taken only with their defaults, and say what to use otherwise.

use anyhow::{Result, bail};

/// The short flag, the long one, the value that changes nothing, and what to do instead.
const FLAGS: [(char, &str, Option<&str>, &str); 12] = [
    ('m', "agg_iters", Some("1"), "raise -n, whose calls are queued back to back"),
    ('a', "average", Some("1"), "the time is always the mean over the ranks"),
    ('p', "parallel_init", None, ""),
    ('z', "blocking", Some("0"), "use -n 1 to time single calls"),
    ('y', "stream_null", Some("0"), "the calls run on the context's own stream"),
    ('G', "cudagraph", Some("0"), "the calls are not captured"),
    ('C', "report_cputime", Some("0"), "LEANCOMM_TRACE records the host's times"),
    ('R', "local_register", Some("0"), "the buffers are not registered"),
    ('N', "run_cycles", Some("1"), "run the command in a loop"),
    ('S', "report_timestamps", Some("0"), "LEANCOMM_TRACE records the times"),
    ('T', "timeout", Some("0"), "set LEANCOMM_TIMEOUT"),
    ('J', "output_file", Some(""), "use --json, and redirect the output"),
];

/// The first flag with a value that is not supported, and the remedy.
pub struct Unsupported(Option<String>);

impl Unsupported {
    pub fn check(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |message| bail!("{message}"))
    }
}

impl clap::Args for Unsupported {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(
            FLAGS.map(|(short, long, ..)| clap::Arg::new(long).short(short).long(long).hide(true)),
        )
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Unsupported {
    fn from_arg_matches(matches: &clap::ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(FLAGS.into_iter().find_map(|(short, long, default, remedy)| {
            let value = matches.get_one::<String>(long)?.trim();
            (value != default?)
                .then(|| format!("nccl-tests' -{short} {value} is not supported; {remedy}"))
        })))
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}
