//! The fixed-capacity list of `step.h`, which derefs to a slice.

use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Vec<T>", into = "Vec<T>")]
#[repr(C)]
pub struct List<T: Clone + Default, const MOST: usize> {
    count: u32,
    unused: u32,
    items: [T; MOST],
}

impl<T: Clone + Default, const MOST: usize> List<T, MOST> {
    pub fn push(&mut self, item: T) {
        self.items[self.count as usize] = item;
        self.count += 1;
    }

    /// Applies `f` to every item, including the unused items, whose addresses are null.
    pub fn map<U: Clone + Default>(&self, f: impl FnMut(&T) -> U) -> List<U, MOST> {
        let (count, items) = (self.count, self.items.each_ref().map(f));
        List {
            count,
            unused: 0,
            items,
        }
    }
}

impl<T: Clone + Default, const MOST: usize> From<Vec<T>> for List<T, MOST> {
    fn from(all: Vec<T>) -> Self {
        let mut list = Self::default();
        all.into_iter().for_each(|item| list.push(item));
        list
    }
}

impl<T: Clone + Default, const MOST: usize> From<List<T, MOST>> for Vec<T> {
    fn from(list: List<T, MOST>) -> Self {
        list.to_vec()
    }
}

impl<T: Clone + Default, const MOST: usize> Default for List<T, MOST> {
    fn default() -> Self {
        let items = std::array::from_fn(|_| T::default());
        Self {
            count: 0,
            unused: 0,
            items,
        }
    }
}

impl<T: Clone + Default, const MOST: usize> Deref for List<T, MOST> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items[..self.count as usize]
    }
}

impl<T: Clone + Default, const MOST: usize> DerefMut for List<T, MOST> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items[..self.count as usize]
    }
}
