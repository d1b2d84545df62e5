//! Lets aya copy the types that bytemuck has checked.

use aya::maps::MapData;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises what `aya::Pod` does: no padding, and any bytes are a value.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub type HashMap<K, V> = aya::maps::HashMap<MapData, Plain<K>, Plain<V>>;
pub type Array<V> = aya::maps::Array<MapData, Plain<V>>;
