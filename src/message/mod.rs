//! Messages, their properties and field tables, and the batches in which they travel.
//!
//! A message keeps the bytes that it came in, so the layout of AMQP 0-9-1's frames is here. Its
//! methods and its conversations are in `protocol/`.

mod batch;
pub mod field;
pub mod frame;
mod properties;
mod table;
mod view;

#[cfg(test)]
pub(crate) use self::batch::tests;
pub use self::batch::{Annotations, Batch, BatchMeta, Format};
pub use self::field::{LongStr, Malformed};
pub use self::properties::Properties;
pub use self::table::{Array, ArrayBuf, Table, TableBuf, Value};
pub use self::view::{BCC, Message, Row, write};
