//! What each rank runs: a program, or a Python script or module as under torchrun.

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

#[derive(Default, clap::Args)]
pub struct Program {
    /// Never run PROGRAM through Python, which is otherwise done for a .py file that cannot run by itself
    #[arg(long, alias = "no_python", conflicts_with = "module")]
    no_python: bool,
    /// PROGRAM is a Python module, as for python -m
    #[arg(short, long)]
    module: bool,
    #[arg(long, alias = "run_path", hide = true)]
    run_path: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub words: Vec<OsString>,
}

impl Program {
    pub fn of(words: Vec<OsString>) -> Self {
        Self { words, no_python: true, ..Self::default() }
    }

    pub fn command_line(&self) -> Vec<OsString> {
        let path = Path::new(&self.words[0]);
        let needs_python = |file: std::fs::Metadata| {
            let is_a_path = path.as_os_str().as_encoded_bytes().contains(&b'/');
            let has_interpreter = std::fs::read(path).is_ok_and(|text| text.starts_with(b"#!"));
            !is_a_path || file.permissions().mode() & 0o111 == 0 || !has_interpreter
        };
        let is_script = path.extension().is_some_and(|extension| extension == "py")
            && path.metadata().is_ok_and(needs_python);
        if self.no_python || !(is_script || self.module || self.run_path) {
            return self.words.clone();
        }
        let python = std::env::var_os("PYTHON_EXEC").filter(|path| !path.is_empty());
        let module = self.module.then(|| "-m".into());
        [python.unwrap_or("python3".into())]
            .into_iter()
            .chain(module)
            .chain(self.words.clone())
            .collect()
    }
}
