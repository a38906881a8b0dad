//! leancomm's errors as PyTorch's exceptions.

use pyo3::prelude::*;

/// The Python side chooses the type.
/// `key` is the context's, if there is one.
pub fn exception(py: Python<'_>, error: leancomm::Error, key: Option<&str>) -> PyErr {
    let arguments = (format!("{:?}", error.kind()), error.to_string(), error.ranks(), key);
    let made = py.import("leancomm._errors").and_then(|it| it.call_method1("exception", arguments));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for leancomm::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, error, None))
    }
}

pub fn invalid(message: String) -> leancomm::Error {
    leancomm::Error::new(leancomm::ErrorKind::InvalidArgument, message)
}
