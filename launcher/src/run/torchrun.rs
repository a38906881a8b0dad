//! The flags of torchrun's that mean nothing here, so that a pasted line still runs or says why not.

use anyhow::{Result, bail};

use crate::console::report;

#[derive(Default, clap::Args)]
pub struct Unsupported {
    // These are about torchrun's own workings.
    #[arg(long, alias = "monitor_interval", hide = true)]
    monitor_interval: Option<String>,
    #[arg(long, alias = "start_method", hide = true)]
    start_method: Option<String>,
    #[arg(long, alias = "event_log_handler", hide = true)]
    event_log_handler: Option<String>,
    #[arg(long, alias = "signals_to_handle", hide = true)]
    signals_to_handle: Option<String>,

    #[arg(long, alias = "rdzv_conf", hide = true)]
    rdzv_conf: Option<String>,
    #[arg(long, alias = "local_addr", hide = true)]
    local_addr: Option<String>,
    #[arg(long, alias = "numa_binding", hide = true)]
    numa_binding: Option<String>,
    #[arg(long, alias = "log_line_prefix_template", hide = true)]
    log_line_prefix_template: Option<String>,

    #[arg(long, alias = "virtual_local_rank", hide = true)]
    virtual_local_rank: bool,
    #[arg(long, alias = "logs_specs", hide = true)]
    logs_specs: Option<String>,
    #[arg(long, alias = "duplicate_stdout_filters", hide = true)]
    duplicate_stdout_filters: Option<String>,
    #[arg(long, alias = "duplicate_stderr_filters", hide = true)]
    duplicate_stderr_filters: Option<String>,
}

impl Unsupported {
    pub fn check(&self) -> Result<()> {
        let refused = [
            (
                "virtual-local-rank",
                self.virtual_local_rank,
                "set CUDA_VISIBLE_DEVICES in a wrapper",
            ),
            ("logs-specs", self.logs_specs.is_some(), "use --log-dir and --tee"),
            (
                "duplicate-stdout-filters",
                self.duplicate_stdout_filters.is_some(),
                "filter the files of --log-dir",
            ),
            (
                "duplicate-stderr-filters",
                self.duplicate_stderr_filters.is_some(),
                "filter the files of --log-dir",
            ),
        ];
        if let Some((flag, _, remedy)) = refused.into_iter().find(|(_, is_given, _)| *is_given) {
            bail!("torchrun's --{flag} is not supported; {remedy}");
        }
        let ignored = [
            ("rdzv-conf", &self.rdzv_conf, "LEANCOMM_TIMEOUT sets the deadline"),
            (
                "local-addr",
                &self.local_addr,
                "LEANCOMM_IFNAME or LEANCOMM_ADDRESS chooses a rank's address",
            ),
            ("numa-binding", &self.numa_binding, "each rank gets a share of the cores"),
            (
                "log-line-prefix-template",
                &self.log_line_prefix_template,
                "a line starts with its rank",
            ),
        ];
        for (flag, _, instead) in ignored.into_iter().filter(|(_, value, _)| value.is_some()) {
            report(&format!("torchrun's --{flag} has no effect here; {instead}"));
        }
        Ok(())
    }
}
