//! dBase and FoxPro files, as a running program shares them. Nothing here knows of replication.

mod codepage;
mod container;
mod disk;
mod field;
mod folder;
mod header;
mod index;
mod memo;
mod table;
mod values;

pub use codepage::{CodePage, UnknownCodePage};
pub use container::Description;
pub use disk::{InUse, Patience};
pub use field::{Field, FieldType};
pub use folder::Folder;
pub use index::Index;
pub use table::{Access, Table};
