//! The symbols that stand in for data.
//!
//! An expression is one rank's input or a fold of expressions. It need not say which block it is
//! about, because data never changes blocks.

use std::collections::HashMap;

/// Equal expressions are built from the same folds in the same order, and so have the same bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Expression(usize);

impl Expression {
    pub fn input_of(rank: usize) -> Self {
        Self(rank)
    }
}

/// Every expression met so far.
pub(super) struct Expressions {
    /// For each expression, one bit for each rank whose input it holds.
    shares: Vec<Vec<u64>>,
    folds: HashMap<Vec<Expression>, Expression>,
}

impl Expressions {
    pub fn new(ranks: usize) -> Self {
        let only = |rank: usize| {
            let mut words = vec![0; ranks.div_ceil(64)];
            words[rank / 64] = 1 << (rank % 64);
            words
        };
        Self { shares: (0..ranks).map(only).collect(), folds: HashMap::new() }
    }

    /// The fold of one or more operands, or else a rank whose input it would count twice.
    pub fn fold(&mut self, operands: &[Expression]) -> Result<Expression, usize> {
        if let [only] = operands {
            return Ok(*only);
        }
        if let Some(known) = self.folds.get(operands) {
            return Ok(*known);
        }
        let mut union = vec![0; self.shares[0].len()];
        for operand in operands {
            for (index, (all, more)) in union.iter_mut().zip(&self.shares[operand.0]).enumerate() {
                let twice: u64 = *all & more;
                if twice != 0 {
                    return Err(index * 64 + twice.trailing_zeros() as usize);
                }
                *all |= more;
            }
        }
        let fold = Expression(self.shares.len());
        self.shares.push(union);
        self.folds.insert(operands.to_vec(), fold);
        Ok(fold)
    }

    pub fn holds(&self, expression: Expression, rank: usize) -> bool {
        self.shares[expression.0][rank / 64] >> (rank % 64) & 1 == 1
    }

    pub fn count_shares(&self, expression: Expression) -> usize {
        self.shares[expression.0].iter().map(|word| word.count_ones() as usize).sum()
    }
}
