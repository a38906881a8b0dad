//! The `LEANCOMM_*` variables.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::op::Algorithm;
use crate::os::{Environment, Timeout};
use crate::transport::tcp::{InterfaceChoice, InterfaceNames, MAX_CONNECTIONS};
use crate::types::{Error, MAX_MEMORY_BYTES, Result};

const MAX_SECRET_BYTES: usize = 1024;

pub(crate) const DEFAULT_TIMEOUT: Timeout =
    Timeout { duration: Duration::from_secs(600), setting: "LEANCOMM_TIMEOUT" };

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TransportChoice {
    Auto,
    Shm,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NcclMode {
    Blocking,
    NonBlocking,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GpuSettings {
    pub mode: NcclMode,
    pub checks_before_launch: bool,
    pub exits_if_stuck: bool,
}

impl GpuSettings {
    fn read(env: &Environment) -> Result<Self> {
        let mode =
            env.parse("LEANCOMM_NCCL_MODE", "blocking or nonblocking", |choice| {
                match choice.replace(['-', '_', ' '], "").as_str() {
                    "blocking" => Some(NcclMode::Blocking),
                    "nonblocking" => Some(NcclMode::NonBlocking),
                    _ => None,
                }
            })?;
        Ok(Self {
            mode: mode.unwrap_or(NcclMode::Blocking),
            checks_before_launch: env.switch("LEANCOMM_CHECK_BEFORE_LAUNCH")?,
            exits_if_stuck: env.switch("LEANCOMM_EXIT_IF_STUCK")?,
        })
    }
}

pub(crate) struct Settings {
    pub transport: TransportChoice,
    pub interfaces: InterfaceChoice,
    /// The ports at which a rank may listen, in the order to try them. Port 0 is any free one.
    pub ports: Vec<u16>,
    /// What to offer to the peers in place of this host's own addresses.
    pub address: Option<IpAddr>,
    /// Between two ranks on different hosts.
    pub connections: usize,
    /// Lets tests put ranks of one machine on different hosts, without being root.
    pub pretended_host: Option<String>,
    pub timeout: Timeout,
    /// Empty if there is none.
    pub secret: String,
    pub staging_bytes: usize,
    pub has_single_copy: bool,
    pub workspace_bytes: usize,
    pub trace_folder: Option<PathBuf>,
    pub gpu: GpuSettings,
    /// Lets tests start the numbers of operations near their wrap.
    pub first_sequence: u64,
    /// Lets tests force an algorithm wherever it can run. All ranks need the same.
    pub forced_algorithm: Option<Algorithm>,
}

impl Settings {
    /// Reads the variables. A `timeout` or `secret` from the program goes before its variable.
    pub fn read(
        env: &Environment,
        timeout: Option<Duration>,
        secret: Option<&str>,
    ) -> Result<Self> {
        let transport =
            env.parse("LEANCOMM_TRANSPORT", "one of auto, shm and tcp", |choice| match choice {
                "auto" => Some(TransportChoice::Auto),
                "shm" => Some(TransportChoice::Shm),
                "tcp" => Some(TransportChoice::Tcp),
                _ => None,
            })?;
        let secret = secret.or(env.get("LEANCOMM_SECRET")).unwrap_or_default().trim().to_owned();
        if secret.len() > MAX_SECRET_BYTES {
            let message =
                format!("the secret (LEANCOMM_SECRET) is longer than {MAX_SECRET_BYTES} bytes");
            return Err(Error::invalid(message));
        }
        let timeout = match timeout {
            Some(timeout) => {
                Timeout { duration: check_timeout(timeout)?, setting: "ManagerBuilder::timeout" }
            }
            None => env
                .parse(
                    "LEANCOMM_TIMEOUT",
                    "a time above zero, such as 30, 1.5s or 10m, or none",
                    duration,
                )?
                .map_or(DEFAULT_TIMEOUT, |duration| Timeout { duration, ..DEFAULT_TIMEOUT }),
        };
        let size = |name| env.parse(name, "a size up to 1T, such as 65536, 512K or 4M", byte_size);
        let [allowed, preferred] = ["LEANCOMM_IFNAME", "NCCL_SOCKET_IFNAME"]
            .map(|name| InterfaceNames::parse(env.get(name).unwrap_or_default()));
        let ports =
            env.parse("LEANCOMM_PORTS", "a range of ports, such as 29500-29600", port_range)?;
        // From the top, and never the rendezvous's own, which the job's next manager needs again.
        let master_port = env.number("MASTER_PORT").ok().flatten();
        let is_free = |port: &u16| Some(usize::from(*port)) != master_port;
        let address = env.parse("LEANCOMM_ADDRESS", "an IP address without a port", |text| {
            text.trim_matches(['[', ']']).parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified())
        })?;
        let expected = format!("a number from 1 to {MAX_CONNECTIONS}");
        let connections = env.parse("LEANCOMM_CONNECTIONS", &expected, |text| {
            text.parse().ok().filter(|number| (1..=MAX_CONNECTIONS).contains(number))
        })?;
        Ok(Self {
            connections: connections.unwrap_or(1),
            transport: transport.unwrap_or(TransportChoice::Auto),
            interfaces: InterfaceChoice { allowed, preferred },
            ports: ports.map_or(vec![0], |ports| ports.rev().filter(is_free).collect()),
            address,
            pretended_host: env.get("_LEANCOMM_HOST").map(str::to_owned),
            timeout,
            secret,
            staging_bytes: size("LEANCOMM_STAGING_BYTES")?.unwrap_or(4 << 20),
            has_single_copy: env.get("LEANCOMM_SINGLE_COPY").is_none()
                || env.switch("LEANCOMM_SINGLE_COPY")?,
            workspace_bytes: size("LEANCOMM_WORKSPACE_BYTES")?.unwrap_or(0),
            trace_folder: env.path("LEANCOMM_TRACE")?,
            gpu: GpuSettings::read(env)?,
            forced_algorithm: env.parse(
                "_LEANCOMM_ALGORITHM",
                "an algorithm",
                Algorithm::from_name,
            )?,
            first_sequence: env.number("_LEANCOMM_SEQUENCE")?.unwrap_or(0) as u64,
        })
    }
}

pub(crate) fn check_timeout(timeout: Duration) -> Result<Duration> {
    if timeout.is_zero() {
        Err(Error::invalid("the timeout must be above zero"))
    } else {
        Ok(timeout)
    }
}

fn duration(text: &str) -> Option<Duration> {
    if matches!(text, "none" | "inf" | "infinite" | "infinity" | "never" | "off" | "unlimited") {
        return Some(Duration::MAX);
    }
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    duration.filter(|duration| !duration.is_zero())
}

fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let mut ends = text.split(['-', ':', '.', ' ']).filter(|end| !end.is_empty()).map(str::parse);
    let (first, last) = (ends.next()?.ok()?, ends.next().transpose().ok()?);
    let last = last.unwrap_or(first);
    (text.starts_with(|first: char| first.is_ascii_digit())
        && (1..=last).contains(&first)
        && ends.next().is_none())
    .then_some(first..=last)
}

fn byte_size(text: &str) -> Option<usize> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text).ok()?;
    usize::try_from(bytes).ok().filter(|&bytes| bytes <= MAX_MEMORY_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Result<Settings> {
        Settings::read(&[(name, value)].into_iter().collect(), None, None)
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        let cases = [
            ("30", 30_000),
            ("0.25", 250),
            ("1.5s", 1500),
            (" 1.5 S\r\n", 1500),
            ("500ms", 500),
            ("10m", 600_000),
            ("10M", 600_000),
            ("10 Minutes", 600_000),
            ("1h 30m", 5_400_000),
            ("  ", 600_000),
        ];
        for (text, millis) in cases {
            assert_eq!(
                read("LEANCOMM_TIMEOUT", text).unwrap().timeout.duration.as_millis(),
                millis,
                "{text:?}"
            );
        }
    }

    #[test]
    fn the_deadline_can_be_turned_off() {
        for text in ["none", " None\r\n", "inf", "INFINITY", "off", "never"] {
            assert_eq!(
                read("LEANCOMM_TIMEOUT", text).unwrap().timeout.duration,
                Duration::MAX,
                "{text:?}"
            );
        }
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let cases = [
            ("0", 0),
            ("65536", 65536),
            ("1_048_576", 1 << 20),
            ("512k", 512 << 10),
            ("1.5M", 3 << 19),
        ];
        let four_mebibytes = ["4M", " 4 mb ", "4MiB", ""].map(|text| (text, 4 << 20));
        for (text, bytes) in cases.into_iter().chain(four_mebibytes) {
            assert_eq!(
                read("LEANCOMM_STAGING_BYTES", text).unwrap().staging_bytes,
                bytes,
                "{text:?}"
            );
        }
    }

    #[test]
    fn choices_are_read_as_people_type_them() {
        for text in ["nonblocking", " Non-Blocking\r\n", "NON_BLOCKING"] {
            assert_eq!(read("LEANCOMM_NCCL_MODE", text).unwrap().gpu.mode, NcclMode::NonBlocking);
        }
        assert_eq!(read("LEANCOMM_NCCL_MODE", "").unwrap().gpu.mode, NcclMode::Blocking);
        let exits = |text| read("LEANCOMM_EXIT_IF_STUCK", text).unwrap().gpu.exits_if_stuck;
        assert_eq!(["1", "True", " yes ", "ON"].map(exits), [true; 4]);
        assert_eq!(["0", "false", "No", "off", ""].map(exits), [false; 5]);
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        let cases: [(_, &[_]); _] = [
            ("LEANCOMM_PORTS", &["0", "-5", "9-7", "1-70000", "1-2-3", "1,2", "any"]),
            ("LEANCOMM_ADDRESS", &["node1", "10.0.0.1:5", "0.0.0.0"]),
            (
                "LEANCOMM_TIMEOUT",
                &["soon", "0", "0s", "-1", "nan", "-inf", "1e400", "1,5s", "99999999999999999999h"],
            ),
            ("LEANCOMM_STAGING_BYTES", &["lots", "-4M", "4X", "2T", "1,5M", "1e99"]),
            ("LEANCOMM_WORKSPACE_BYTES", &["M"]),
            ("LEANCOMM_TRANSPORT", &["udp"]),
            ("LEANCOMM_CONNECTIONS", &["0", "17", "-1", "2.5", "many"]),
            ("LEANCOMM_SINGLE_COPY", &["cma"]),
            ("LEANCOMM_NCCL_MODE", &["1", "block"]),
            ("LEANCOMM_CHECK_BEFORE_LAUNCH", &["2", "always"]),
            ("LEANCOMM_EXIT_IF_STUCK", &["5s"]),
        ];
        for (name, values) in cases {
            for value in values {
                let error = read(name, value).err().unwrap_or_else(|| panic!("{value:?} passed"));
                assert!(error.to_string().contains(name), "{error}");
            }
        }
        assert!(read("LEANCOMM_TRANSPORT", " TCP ").unwrap().transport == TransportChoice::Tcp);
        for text in ["7-9", " 7 - 9\r\n", "7:9", "7..9", "7 9"] {
            assert_eq!(read("LEANCOMM_PORTS", text).unwrap().ports, [9, 8, 7], "{text:?}");
        }
        assert_eq!(read("LEANCOMM_ADDRESS", "[FD00::1]").unwrap().address, "fd00::1".parse().ok());
    }
}
