"""The workloads as bare loops, which show what TensorFlow can reach at best. `speed.py --bare` times them.

They do the arithmetic of each update, and step the envs. They have no checks, logs, metrics or running statistics,
and end an episode's values at a time limit too. They are for timing only.
"""

import itertools

import numpy as np
import tensorflow as tf

from rlphase._tf_internals import direct_call

RANDOM = np.random.default_rng(0)
CONVOLUTIONS = [((8, 8, 4, 32), 4), ((4, 4, 32, 64), 2), ((3, 3, 64, 64), 1)]
"""The kernel and the stride of each layer of Mnih et al."""


class Model:
    """A ReLU network with Adam. A small one keeps its weights in one vector, since each variable costs time."""

    def __init__(self, inputs, widths, outputs):
        kernels = list(itertools.pairwise([inputs, *widths, outputs]))
        if not widths:
            kernels = [kernel for kernel, _ in CONVOLUTIONS] + [(3136, 512), (512, outputs)]
        self.shapes = [shape for kernel in kernels for shape in (kernel, kernel[-1:])]
        self.ends = np.cumsum([np.prod(shape) for shape in self.shapes]).tolist()
        self.is_small = self.ends[-1] < 2**15
        stored = [(self.ends[-1],)] if self.is_small else self.shapes
        self.weights = [tf.Variable(RANDOM.normal(0, 0.03, shape), dtype=tf.float32) for shape in stored]
        self.target, self.means, self.squares = ([tf.Variable(0 * w) for w in self.weights] for _ in range(3))

    def layers(self, weights, reshape=tf.reshape):
        if self.is_small:
            places = zip([0, *self.ends], self.ends, self.shapes)
            weights = [reshape(weights[0][start:end], shape) for start, end, shape in places]
        return list(zip(weights[::2], weights[1::2]))

    def __call__(self, x, weights=None):
        *hidden, (kernel, bias) = self.layers(weights or self.weights)
        if x.dtype == tf.uint8:
            x = tf.cast(x, tf.float32) / 255
            for _, stride in CONVOLUTIONS:
                filters, offsets = hidden.pop(0)
                x = tf.nn.relu(tf.nn.conv2d(x, filters, stride, "VALID") + offsets)
            x = tf.reshape(x, (x.shape[0], -1))
        for matrix, offsets in hidden:
            x = tf.nn.relu(x @ matrix + offsets)
        return x @ kernel + bias

    def minimize(self, loss):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self.weights)
            value = loss()
        gradients, _ = tf.clip_by_global_norm(tape.gradient(value, self.weights), 10.0)
        for weight, gradient, mean, square in zip(self.weights, gradients, self.means, self.squares):
            mean.assign(0.9 * mean + 0.1 * gradient)
            square.assign(0.999 * square + 0.001 * gradient**2)
            weight.assign_sub(1e-4 * mean / (tf.sqrt(square) + 1e-7))


def compiled(function):
    """Compiles a function of arrays at its first call, and calls it as directly as rlphase does."""
    calls = []

    def call(*arrays):
        if not calls:
            specs = [tf.TensorSpec(array.shape, array.dtype) for array in arrays]
            calls.append(
                direct_call(tf.function(function, jit_compile=True).get_concrete_function(*specs), inline=True)
            )
        return calls[0](list(arrays))

    return call


class Learner:
    """Makes updates and chooses actions. Dense networks act in NumPy, and make all their updates in one call."""

    def __init__(self, model, update):
        self.model = model
        self.is_dense = len(model.shapes[0]) == 2
        self.layers = model.layers([weight.numpy() for weight in model.weights], np.reshape)
        self._forward = compiled(lambda x: [model(x)])

        def update_on_each(*batches):
            if len(batches[0]) == 1:
                update(*(batch[0] for batch in batches))
            else:
                for index in tf.range(len(batches[0])):
                    update(*(batch[index] for batch in batches))
            return [weight.read_value() for weight in model.weights] if self.is_dense else [tf.zeros(0)]

        self._update = compiled(update_on_each)

    def learn(self, store, rows):
        """Makes an update for each row of indices into the arrays of `store`."""
        if self.is_dense:
            self.layers = self.model.layers(self._update(*(array[rows] for array in store)), np.reshape)
        else:
            for row in rows:
                self._update(*(array[row[None]] for array in store))

    def outputs(self, x):
        if not self.is_dense:
            return self._forward(x)[0]
        for kernel, bias in self.layers[:-1]:
            x = np.maximum(x @ kernel + bias, 0)
        return x @ self.layers[-1][0] + self.layers[-1][1]


def dqn(work, size, count):
    q = Model(size, work.layers, count)

    def update(seen, actions, rewards, ended, reached):
        targets = rewards + 0.99 * (1 - ended) * tf.reduce_max(q(reached, q.target), axis=1)
        taken = tf.one_hot(tf.cast(actions, tf.int32), count)
        q.minimize(lambda: tf.reduce_mean((tf.reduce_sum(q(seen) * taken, axis=1) - targets) ** 2))

    def choose(values):
        return np.where(RANDOM.random(len(values)) < 0.05, RANDOM.integers(count), values.argmax(axis=1))

    return Learner(q, update), choose


def ppo(work, size, count):
    """Rewards stand in for advantages, so it leaves out the critic's pass over the rollout."""
    actor, critic = Model(size, work.layers, count), Model(size, work.layers, 1)

    def update(seen, actions, rewards, ended, reached):
        def actor_loss():
            taken = tf.one_hot(tf.cast(actions, tf.int32), count)
            ratios = count * tf.exp(tf.reduce_sum(tf.nn.log_softmax(actor(seen)) * taken, axis=1))
            return -tf.reduce_mean(tf.minimum(ratios * rewards, tf.clip_by_value(ratios, 0.8, 1.2) * rewards))

        actor.minimize(actor_loss)
        critic.minimize(lambda: tf.reduce_mean((critic(seen)[:, 0] - rewards) ** 2))

    return Learner(actor, update), lambda logits: (logits + RANDOM.gumbel(size=logits.shape)).argmax(axis=1)


def sac(work, size, count):
    actor, critics = Model(size, work.layers, 2), [Model(size + 1, work.layers, 1) for _ in range(2)]

    def soft_value(seen, of_targets):
        mean, log_deviation = tf.split(actor(seen), 2, axis=1)
        actions = tf.tanh(mean + tf.exp(log_deviation) * tf.random.normal(mean.shape))
        joined = tf.concat([seen, actions], axis=1)
        values = [critic(joined, critic.target if of_targets else None) for critic in critics]
        return (tf.minimum(*values) + 0.1 * (log_deviation + tf.math.log(1.001 - actions**2)))[:, 0]

    def update(seen, actions, rewards, ended, reached):
        targets = rewards + 0.99 * (1 - ended) * soft_value(reached, of_targets=True)
        joined = tf.concat([seen, actions[:, None]], axis=1)
        for critic in critics:
            critic.minimize(lambda critic=critic: tf.reduce_mean((critic(joined)[:, 0] - targets) ** 2))
            for target, weight in zip(critic.target, critic.weights):
                target.assign_add(0.005 * (weight - target))
        actor.minimize(lambda: -tf.reduce_mean(soft_value(seen, of_targets=False)))

    return Learner(actor, update), lambda outputs: np.tanh(outputs[:, :1] + RANDOM.normal(size=(1, 1)))


def loop(work):
    """A function that trains for a number of steps."""
    space, actions = work.make_env().observation_space, work.make_env().action_space
    make = {"dqn": dqn, "ppo": ppo, "sac": sac}[work.algorithm]
    learner, choose = make(work, space.shape[0], int(getattr(actions, "n", 1)))
    capacity = (work.train_every if work.algorithm == "ppo" else work.capacity) // work.envs * work.envs
    seen, reached = (np.zeros((capacity, *space.shape), space.dtype) for _ in range(2))
    store = [seen, *(np.zeros(capacity, np.float32) for _ in range(3)), reached]
    env = work.make_env() if work.envs == 1 else work.make_vector_env()

    def steps():
        now, _ = env.reset(seed=0)
        for total in itertools.count(work.envs, work.envs):
            action = choose(learner.outputs(now[None]))[0] if work.envs == 1 else choose(learner.outputs(now))
            after, reward, terminated, truncated, _ = env.step(action)
            start = (total - work.envs) % capacity
            for array, values in zip(store, (now, action, reward, terminated | truncated, after)):
                array[start : start + work.envs] = values
            now = env.reset()[0] if work.envs == 1 and (terminated or truncated) else after
            if total % work.train_every == 0 and work.algorithm == "ppo":
                orders = [RANDOM.permutation(capacity) for _ in range(work.updates)]
                learner.learn(store, np.reshape(orders, (-1, work.batch_size)))
            elif total % work.train_every == 0:
                learner.learn(store, RANDOM.integers(min(total, capacity), size=(work.updates, work.batch_size)))
            yield

    running = steps()
    return lambda count: list(itertools.islice(running, count // work.envs))
