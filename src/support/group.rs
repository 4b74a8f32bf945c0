//! Grouping that keeps the order of first appearance.

use std::collections::HashMap;
use std::hash::Hash;

/// Sorts `items` into groups of equal key, in order of first appearance.
pub fn grouped<T, K: Clone + Eq + Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let mut places = HashMap::new();
    let mut groups = Vec::new();
    for item in items {
        let place = *places.entry(key(&item)).or_insert_with_key(|key| {
            groups.push((key.clone(), Vec::new()));
            groups.len() - 1
        });
        groups[place].1.push(item);
    }
    groups
}

/// `items` without repeats, in order of first appearance.
pub fn distinct<T: Clone + Eq + Hash>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let groups = grouped(items, T::clone);
    groups.into_iter().map(|(item, _)| item).collect()
}
