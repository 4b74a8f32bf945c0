//! The names of a split model's files.

/// A file name of the form `STEM-00002-of-00005.gguf`.
#[derive(Debug, PartialEq)]
pub struct ShardName<'a> {
    pub stem: &'a str,
    /// From 1.
    pub number: u64,
    pub count: u64,
}

impl<'a> ShardName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let five_digits = |text: &str| text.parse().ok().filter(|_| text.len() == 5);
        let (number, count) = (five_digits(number)?, five_digits(count)?);
        (1..=count).contains(&number).then_some(Self {
            stem,
            number,
            count,
        })
    }

    /// The names of all the shards, in order.
    pub fn all(&self) -> impl Iterator<Item = String> {
        (1..=self.count)
            .map(|number| format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count))
    }
}
