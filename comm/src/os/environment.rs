//! Environment variables, read as people type them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::types::{Error, Result};

/// A snapshot of one process's variables. Surrounding spaces don't count, and empty means unset.
#[derive(Default)]
pub(crate) struct Environment(HashMap<String, String>);

impl Environment {
    pub fn current() -> Self {
        let text = |raw: OsString| raw.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    /// The variables that this process's parent started with, then its parent's, and so on for
    /// as far as they can be read.
    pub fn of_ancestors() -> impl Iterator<Item = Self> {
        ancestors().map_while(|pid| {
            let block = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
            let block = String::from_utf8_lossy(&block);
            Some(block.split('\0').filter_map(|entry| entry.split_once('=')).collect())
        })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// Parses a variable in lower case. `expected` completes "NAME is not ...".
    pub fn parse<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        parse(&value.to_ascii_lowercase())
            .map(Some)
            .ok_or_else(|| Error::invalid(format!("{name}={value:?} is not {expected}")))
    }

    /// `~` is the home folder, also where no shell has expanded it.
    pub fn path(&self, name: &str) -> Result<Option<PathBuf>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        if value.contains(char::REPLACEMENT_CHARACTER) {
            return Err(Error::invalid(format!("{name}={value:?} is not a path in UTF-8")));
        }
        Ok(Some(match (Path::new(value).strip_prefix("~"), self.get("HOME")) {
            (Ok(rest), Some(home)) => Path::new(home).join(rest),
            _ => value.into(),
        }))
    }

    /// Off if it is unset.
    pub fn switch(&self, name: &str) -> Result<bool> {
        let is_on = self.parse(name, "1 or 0", |value| match value {
            "1" | "true" | "yes" | "on" => Some(true),
            "0" | "false" | "no" | "off" => Some(false),
            _ => None,
        })?;
        Ok(is_on.unwrap_or(false))
    }

    pub fn number(&self, name: &str) -> Result<Option<usize>> {
        self.parse(name, "a whole number", |value| value.parse().ok())
    }
}

impl<Text: Into<String>> FromIterator<(Text, Text)> for Environment {
    fn from_iter<I: IntoIterator<Item = (Text, Text)>>(variables: I) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

/// The pids of this process's parent, its parent, and so on.
pub(crate) fn ancestors() -> impl Iterator<Item = String> {
    let parent_of = |pid: &String| {
        let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| Some(line.strip_prefix("PPid:")?.trim().to_owned()))
    };
    std::iter::successors(parent_of(&"self".to_owned()), parent_of)
}
