//! Recurrent layers over `[.., positions, features]`. They give the state at every position.

use unipool::{Array, Result, ops};

use super::{add_bias, initial};
use crate::Module;

/// The input's share of each step, from one product.
fn steps(x: &Array, weight: &Array, bias: Option<&Array>) -> Result<Vec<Array>> {
    let weight = weight.transpose(..)?;
    bias.map_or_else(|| x.matmul(&weight), |bias| ops::addmm(bias, x, &weight, 1.0, 1.0))?.unstack(-2)
}

/// The weights of the input and of the state, and the bias, for `gates` stacked gates.
fn parameters(inputs: usize, hidden: usize, gates: usize) -> Result<[Array; 3]> {
    let rows = hidden.saturating_mul(gates);
    Ok([initial(&[rows, inputs], hidden)?, initial(&[rows, hidden], hidden)?, initial(&[rows], hidden)?])
}

/// An Elman network: `h = tanh(input_weight @ x + state_weight @ h + bias)`.
#[derive(Clone, Debug, Module)]
pub struct Rnn {
    /// `[hidden, inputs]`.
    #[module(rename = "Wxh")]
    pub input_weight: Array,
    /// `[hidden, hidden]`.
    #[module(rename = "Whh")]
    pub state_weight: Array,
    /// `[hidden]`.
    pub bias: Option<Array>,
}

impl Rnn {
    /// With random weights and a bias.
    pub fn new(inputs: usize, hidden: usize) -> Result<Self> {
        let [input_weight, state_weight, bias] = parameters(inputs, hidden, 1)?;
        Ok(Self { input_weight, state_weight, bias: Some(bias) })
    }

    /// The states, starting from `hidden [.., hidden]` or from zeros.
    pub fn forward(&self, x: &Array, hidden: Option<&Array>) -> Result<Array> {
        self.forward_with(x, hidden, Array::tanh)
    }

    /// The same with another `activation` than `tanh`.
    pub fn forward_with(
        &self,
        x: &Array,
        hidden: Option<&Array>,
        activation: impl Fn(&Array) -> Result<Array>,
    ) -> Result<Array> {
        let mut states = Vec::new();
        for step in steps(x, &self.input_weight, self.bias.as_ref())? {
            let share = states.last().or(hidden).map(|state| state.matmul(&self.state_weight.transpose(..)?));
            states.push(activation(&add_bias(step, share.transpose()?.as_ref())?)?);
        }
        ops::stack(&states, -2)
    }
}

/// A gated recurrent unit. Its weights stack the reset gate, the update gate and the candidate.
#[derive(Clone, Debug, Module)]
pub struct Gru {
    /// `[3 * hidden, inputs]`.
    #[module(rename = "Wx")]
    pub input_weight: Array,
    /// `[3 * hidden, hidden]`.
    #[module(rename = "Wh")]
    pub state_weight: Array,
    /// `[3 * hidden]`.
    #[module(rename = "b")]
    pub bias: Option<Array>,
    /// `[hidden]`, for the state's share of the candidate.
    #[module(rename = "bhn")]
    pub candidate_bias: Option<Array>,
}

impl Gru {
    /// With random weights and biases.
    pub fn new(inputs: usize, hidden: usize) -> Result<Self> {
        let [input_weight, state_weight, bias] = parameters(inputs, hidden, 3)?;
        Ok(Self {
            input_weight,
            state_weight,
            bias: Some(bias),
            candidate_bias: Some(initial(&[hidden], hidden)?),
        })
    }

    /// The states, starting from `hidden [.., hidden]` or from zeros.
    pub fn forward(&self, x: &Array, hidden: Option<&Array>) -> Result<Array> {
        let weight = &self.state_weight;
        let zeros = ops::zeros(weight.shape().get(1..).unwrap_or_default(), weight.dtype())?;
        let mut states = Vec::new();
        for step in steps(x, &self.input_weight, self.bias.as_ref())? {
            let state = states.last().or(hidden).unwrap_or(&zeros);
            let of_input = step.split(3, -1)?;
            let of_state = state.matmul(&weight.transpose(..)?)?.split(3, -1)?;
            let recalled = add_bias(of_state[2].clone(), self.candidate_bias.as_ref())?;
            let update = of_input[1].add(&of_state[1])?.sigmoid()?;
            let reset = of_input[0].add(&of_state[0])?.sigmoid()?;
            let candidate = of_input[2].add(reset.multiply(recalled)?)?.tanh()?;
            states.push(ops::subtract(1, &update)?.multiply(candidate)?.add(update.multiply(state)?)?);
        }
        ops::stack(&states, -2)
    }
}

/// A long short-term memory. Its weights stack the input gate, the forget gate, the candidate and the output gate.
#[derive(Clone, Debug, Module)]
pub struct Lstm {
    /// `[4 * hidden, inputs]`.
    #[module(rename = "Wx")]
    pub input_weight: Array,
    /// `[4 * hidden, hidden]`.
    #[module(rename = "Wh")]
    pub state_weight: Array,
    /// `[4 * hidden]`.
    pub bias: Option<Array>,
}

impl Lstm {
    /// With random weights and a bias.
    pub fn new(inputs: usize, hidden: usize) -> Result<Self> {
        let [input_weight, state_weight, bias] = parameters(inputs, hidden, 4)?;
        Ok(Self { input_weight, state_weight, bias: Some(bias) })
    }

    /// The hidden states and the cell states, starting from `hidden` and `cell`, `[.., hidden]`, or from zeros.
    pub fn forward(&self, x: &Array, hidden: Option<&Array>, cell: Option<&Array>) -> Result<(Array, Array)> {
        let (mut states, mut cells) = (Vec::new(), Vec::new());
        for step in steps(x, &self.input_weight, self.bias.as_ref())? {
            let mut gates = step.split(4, -1)?;
            // Added gate by gate, the state's share needs no kernel of its own.
            if let Some(state) = states.last().or(hidden) {
                let shares = state.matmul(&self.state_weight.transpose(..)?)?.split(4, -1)?;
                gates =
                    gates.iter().zip(shares).map(|(gate, share)| gate.add(share)).collect::<Result<_>>()?;
            }
            let added = gates[0].sigmoid()?.multiply(gates[2].tanh()?)?;
            let next = match cells.last().or(cell) {
                Some(cell) => gates[1].sigmoid()?.multiply(cell)?.add(added)?,
                None => added,
            };
            states.push(gates[3].sigmoid()?.multiply(next.tanh()?)?);
            cells.push(next);
        }
        Ok((ops::stack(&states, -2)?, ops::stack(&cells, -2)?))
    }
}
