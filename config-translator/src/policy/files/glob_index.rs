//! Finding the few patterns of a long list that could match a path.

use std::collections::BTreeMap;
use std::path::Path;

use super::glob::Glob;

const GRAM: usize = 4;

/// Each pattern's position, filed under four bytes that every path which it matches holds.
#[derive(Clone, Debug, Default)]
pub(super) struct GlobIndex {
    by_gram: BTreeMap<u32, Vec<usize>>,
    /// Those with too little plain text.
    unfiled: Vec<usize>,
}

fn grams(text: &str) -> impl Iterator<Item = u32> {
    let windows = text.as_bytes().windows(GRAM);
    windows.filter_map(|bytes| bytes.try_into().ok().map(u32::from_be_bytes))
}

impl GlobIndex {
    pub fn insert(&mut self, glob: &Glob, position: usize) {
        let base = glob.base().to_string_lossy();
        let load = |gram: &u32| self.by_gram.get(gram).map_or(0, Vec::len);
        match grams(glob.needle()).chain(grams(&base)).min_by_key(load) {
            Some(gram) => self.by_gram.entry(gram).or_default().push(position),
            None => self.unfiled.push(position),
        }
    }

    /// In order, the positions of all that match `path` or a folder above it, among others.
    pub fn candidates(&self, path: &Path) -> Vec<usize> {
        let mut found = self.unfiled.clone();
        if !self.by_gram.is_empty() {
            let path = path.to_string_lossy();
            found.extend(
                grams(&path)
                    .filter_map(|gram| self.by_gram.get(&gram))
                    .flatten(),
            );
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn index_of(globs: &[Glob]) -> GlobIndex {
        let mut index = GlobIndex::default();
        (globs.iter().zip(0..)).for_each(|(glob, position)| index.insert(glob, position));
        index
    }

    #[test]
    fn a_path_meets_few_of_many_patterns() {
        let by_ending = (0..10_000).map(|n| Glob::new("/work".into(), &format!("**/*.key{n}")));
        let by_folder = (0..10_000).map(|n| Glob::new(format!("/work/app{n}").into(), "**/*.json"));
        let index = index_of(&Vec::from_iter(by_ending.chain(by_folder)));
        let met = index.candidates(Path::new("/work/src/package.json")).len();
        assert!(met < 100, "{met}");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::with_cases(1000)
        })]

        #[test]
        fn no_match_is_missed(
            patterns in prop::collection::vec((r"/|/w|/w/abab", r"(ab|abab|é|/|\*|\*\*/|\?){1,4}"), 1..8),
            path in r"/w(/(ab|abab|é){1,2}){1,3}",
        ) {
            let globs = Vec::from_iter(patterns.iter().map(|(base, text)| Glob::new(base.into(), text)));
            let found = index_of(&globs).candidates(path.as_ref());
            for (position, glob) in globs.iter().enumerate() {
                prop_assert!(glob.deepest(path.as_ref()).is_none() || found.contains(&position));
            }
        }
    }
}
