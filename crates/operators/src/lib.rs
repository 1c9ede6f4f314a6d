//! What a pipeline computes: transforms, watermarks, windows and joins.

pub mod failure;
pub mod transform;
pub mod watermark;
pub mod window;
